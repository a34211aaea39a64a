"""Uses a layer's past experiments to predict launch effects and to size confirmation tests.

`records` turns stored analyses into relative effects. `track_record` pools those by layer, using
`arrival` for the share of a screen's direct effect that survives a launch. `sizing` chooses a
confirmation's traffic share and length.
"""
