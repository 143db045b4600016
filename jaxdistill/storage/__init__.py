"""Stored outputs, and the manifests that a resume compares."""
