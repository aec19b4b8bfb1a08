"""Every formula a second time, in float64 and importing nothing from rlnn.

Each function takes the arguments of its namesake. Float arrays come and go as `balls.Ball`s, which
carry a tolerance and a gradient along with the value. Other arrays are NumPy's.
"""
