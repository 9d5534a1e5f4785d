"""From a fused kernel to source: schedules and the two printers."""
