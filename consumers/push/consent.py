"""Who may be notified. Planning asks, and sending asks again, since a push can wait for hours."""

# Why a `user_id` gets no push about an `author_id`, in a query that has both in `pair`; or null.
# Subqueries that give a value are one index probe each, where EXISTS may hash a whole table.
OBJECTION = """coalesce(
    (SELECT 'erased' FROM fanline.users WHERE id = pair.author_id AND erased_at IS NOT NULL),
    (SELECT CASE WHEN erased_at IS NOT NULL THEN 'erased' WHEN NOT push THEN 'opted out' END
     FROM fanline.users WHERE id = pair.user_id),
    (SELECT 'blocked' FROM fanline.blocks
     WHERE blocker_id = pair.user_id AND blocked_id = pair.author_id),
    (SELECT 'blocked' FROM fanline.blocks
     WHERE blocker_id = pair.author_id AND blocked_id = pair.user_id),
    (SELECT 'muted' FROM fanline.mutes WHERE muter_id = pair.user_id AND muted_id = pair.author_id)
)"""
