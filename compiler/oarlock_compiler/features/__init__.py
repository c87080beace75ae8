"""What a user may ask of a program, and how its IR records that for the passes."""
