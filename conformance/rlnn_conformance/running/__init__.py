"""Running checks on a subject, judging the results, and reporting them."""
