"""The paper's second domain: overbooking flights, on the denied boardings that carriers report to the DOT."""
