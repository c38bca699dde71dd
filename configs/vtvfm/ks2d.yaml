description: Snapshots of 2D Kuramoto-Sivashinsky with their tangents (400,000 steps)
extends: vtvfm/ns2d
