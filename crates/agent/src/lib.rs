//! PID 1 in an ortet guest.
