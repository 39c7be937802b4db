"""What all HTTP front ends share: routing, reading bodies and writing replies."""
