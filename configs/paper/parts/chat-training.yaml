# A training stage with the settings of Table 3. It exports the last checkpoint.
command: train
data: {eval_share: 0.01, system_prompt: You are a helpful assistant., max_length: 4096}
train: {epochs: 10, batch_size: 256, eval_every: 200}
optimizer: {learning_rate: 5e-6}
