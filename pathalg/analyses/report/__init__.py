"""The page that `report` writes: one HTML file, which needs no server and no network.

`contents` gathers what it shows as plain data, and `document` inlines that with the files in `assets/` and `vendor/`.
Every figure is computed here, and every table is the answer to a `Call`, which the page offers as a command. The
scripts only choose among the figures, add up those that are shown, and draw.
"""
