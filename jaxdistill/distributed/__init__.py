"""Devices, meshes, sharding and collectives across hosts."""
