"""How fast the hardware could run a step, from the model's shape and the device's peaks."""
