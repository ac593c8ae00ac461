"""Recording the command, the model and the input that produced each output file."""
