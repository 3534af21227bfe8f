"""Retrieval metrics (CMC, mAP, mINP) computed by counting ranks, and re-ranking methods."""
