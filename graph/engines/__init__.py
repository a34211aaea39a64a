"""Execution engines, which hold the shards of a hypergraph and run functions on them.

`sharded` defines the map-reduce interface. `local` implements it with threads, and `ray` with Ray
actors.
"""
