"""What every request passes through, whatever its route. `routing` has the public names."""
