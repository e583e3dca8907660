"""Loss scalers, and the AMP protocol between a scaler and an optimizer."""
