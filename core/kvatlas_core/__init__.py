"""Keys, index, fleet state, bookings and placement. No I/O, no clock: time is an argument."""
