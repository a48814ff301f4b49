"""From one prompt to its baselines: which words the answer rests on, and what they can be swapped for."""
