"""Networks without tokens, which run whole: timm's MobileNetV3, and any Keras image classifier."""
