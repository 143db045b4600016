"""The built-in reward for mathematics: `extraction` finds an answer, `comparison` judges it."""
