"""Topologies as plain values, their checks, and routes as pure functions of them."""
