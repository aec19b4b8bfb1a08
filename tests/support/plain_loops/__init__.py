"""The oracle's own check: each formula as slow, scalar float64 loops, which are right on sight.

Where a formula stops a gradient inside itself, it takes `held`: the arguments as they were before
finite differences moved them.
"""
