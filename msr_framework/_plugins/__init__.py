"""Finding plugins, and the runners and topologies that they bring."""
