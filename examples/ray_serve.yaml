# The server on a Ray cluster: serve run examples/ray_serve.yaml
# docs/server.md explains the choices. `serve deploy` and KubeRay take the same file.
# `args` takes `bundle` and the flags of `keras-janus serve`, spelt with underscores. `bundle` and
# `cors_origin` may be lists. The address and TLS go under `http_options`.
# To change the model, change `bundle` and deploy again: Ray then replaces the replicas.
# To change how they follow the load, override `autoscaling_config` of the deployment `janus`.
http_options:
  # Any but a loopback address needs KERAS_JANUS_TOKEN in the environment of the cluster's nodes,
  # or `no_auth: true` among the args.
  host: 127.0.0.1
  port: 8000
  keep_alive_timeout_s: 75

applications:
  - name: keras-janus
    import_path: keras_janus.cloud.ray_serve:build
    route_prefix: /
    args:
      # One folder, or a list such as [old, new]. On several machines, absolute paths that every
      # node has.
      bundle: bundle
      engine: auto
      threads: 1 # Also the CPUs that each replica reserves.
      replicas: 1
      max_replicas: 2
