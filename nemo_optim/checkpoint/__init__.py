"""What every kind of checkpoint shares: DCP files, atomic writes and format versions."""
