"""The page that `report` writes: one HTML file, which needs no server and no network.

`contents` gathers what it shows as plain data, with `places`, `routes`, `inside` and `attention`, and `document`
inlines that with the files in `assets/` and `vendor/`. Every figure is computed here. The scripts only choose among
them, add up those that are shown, and draw.
"""
