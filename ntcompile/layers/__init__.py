"""Trace and fuse a model's repeated layers once.

`repeats` finds the layers in Dynamo's graph that compute the same. `shortening` drops those that
add nothing new, and AOTAutograd and our rules see only that short graph. `expansion` then puts the
dropped layers back, as copies of the fused ones. Inductor gets the graph that it would have got.
"""
