"""fanline's exchanges, queues and bindings as data, and how they are declared and checked."""
