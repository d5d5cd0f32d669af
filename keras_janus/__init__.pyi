from .api import Bundle as Bundle
from .core.schedule import Schedule as Schedule
from .edge.client import Client as Client
from .edge.events import Event as Event
from .edge.result import Result as Result
from .export.bundles import export_bundle as export_bundle
from .export.tflite import export_tflite as export_tflite
from .mec.layer import MECConv2D as MECConv2D
from .models.copying import convert_to_mec as convert_to_mec
from .models.token_pruning import TokenPruning as TokenPruning
from .models.variants import prune as prune
from .models.variants import split as split
from .models.vit import ViT as ViT
from .optimizers.accumulation import AccumAdam as AccumAdam
from .optimizers.accumulation import AccumAdamW as AccumAdamW
from .optimizers.accumulation import (
    extend_with_gradient_accumulation as extend_with_gradient_accumulation,
)
from .optimizers.flush import FlushAccumulation as FlushAccumulation
from .training.distill import distill as distill
from .training.finetune import finetune as finetune

__version__: str
