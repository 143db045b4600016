"""On-policy rollouts: sampling, tool turns, rewards and batching."""
