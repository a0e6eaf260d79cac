"""Masked sums, after Bonawitz and others (CCS 2017) and Bell and others (CCS 2020).

1. Each site sends a card with a fresh X25519 key, and the server draws up a roster of the cards.
2. Each site adds to its sums a mask for each neighbour on the roster, which that neighbour takes
   away, and a mask of its own. It seals a share of its own mask's seed for each neighbour.
3. Once every site on the roster has answered, the sites give up their own seeds, and the shares of
   their neighbours' in case those have gone. That opens the total and nothing else.

Unlike in the papers, no pair's mask is ever given up. If a site fails in step 2, the server asks
again under another roster. The first replies keep their own masks, so a late one opens nothing.
"""
