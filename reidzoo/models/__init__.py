"""The models, one file per paper, and the backbones, necks and text layers that they share."""
