"""The synthetic images and captions of `dataset=demo`."""
