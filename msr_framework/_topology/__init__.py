"""Topologies as plain values, and routes as pure functions of them."""
