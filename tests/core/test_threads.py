import subprocess
import sys

SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
import numpy, threadpoolctl
from keras_janus.core.threads import single_blas_thread

def count():
    return max(x["num_threads"] for x in threadpoolctl.threadpool_info())

usual, other = count(), ThreadPoolExecutor(1)
with single_blas_thread():
    assert count() == 1
first, second = single_blas_thread(), single_blas_thread()
other.submit(first.__enter__).result()
assert count() == 1
with second:
    other.submit(first.__exit__, None, None, None).result()
    assert count() == 1
assert count() == usual
"""


def test_any_thread_limits_blas_and_the_last_one_restores_it():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
