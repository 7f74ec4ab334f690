"""The airline study: Table 1's policies, their scores, and the tables and figures."""
