"""`ding-rlhf chat`: talking to a trained model, beside the one that it started from.

`target.py` finds the weights and the settings without importing torch. `session.py` loads them and holds conversations.
"""
