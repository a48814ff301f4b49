"""What a model is made of, and the networkx graph that it is lowered into. No torch here."""
