"""What a model is: its layers and their weights. The back ends in the other folders run it."""
