"""The one training loop, its back ends, its checkpoints and its run folders. It knows no method."""
