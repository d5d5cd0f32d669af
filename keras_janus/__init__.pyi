from .core.schedule import Schedule as Schedule
from .edge.client import Client as Client
from .edge.events import Event as Event
from .edge.result import Result as Result
from .export.bundles import export_bundle as export_bundle
from .export.tflite import export_tflite as export_tflite
from .mec.conversion import convert_to_mec as convert_to_mec
from .mec.layer import MECConv2D as MECConv2D
from .optimizers.accumulation import AccumAdam as AccumAdam
from .optimizers.accumulation import AccumAdamW as AccumAdamW
from .optimizers.accumulation import (
    extend_with_gradient_accumulation as extend_with_gradient_accumulation,
)
from .optimizers.flush import FlushAccumulation as FlushAccumulation
from .training.distill import distill as distill
from .training.finetune import finetune as finetune
from .vit.model import ViT as ViT
from .vit.splitting import prune as prune
from .vit.splitting import split as split
from .vit.token_pruning import TokenPruning as TokenPruning
from .workflow.bundle import Bundle as Bundle

__version__: str
