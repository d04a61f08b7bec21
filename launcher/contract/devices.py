"""The probe of the server's devices. For each rank, it gives the bytes of weights that its device reads in a second."""

PROBE = "launcher.serve.probe"
MARK = "ddpctl devices: "  # starts the line with the probe's answer
