"""What every axis shares: a parameter's spec and its stand-in at run time, the model's structure, and patches."""
