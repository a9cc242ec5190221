"""What a stage's author implements and declares, and what a stage is given."""
