"""The statements on `watermarks`: how far each lane is accounted for, and how far it has moved.

Each takes the consumer as `%(name)s`.
"""

# A watermark whose row has left the log says nothing of what is there now.
READ = """
    SELECT published_at, id FROM fanline.watermarks JOIN fanline.event_log log
    USING (published_at, id) WHERE consumer = %(name)s AND watermarks.vip = %(vip)s
    UNION ALL
    SELECT coalesce(min(since), now()), 0 FROM fanline.subscriptions WHERE consumer = %(name)s
    ORDER BY 1 DESC, 2 DESC LIMIT 1
"""
ADVANCE = """
    INSERT INTO fanline.watermarks AS mark (consumer, vip, published_at, id)
    SELECT %(name)s, %(vip)s, published_at, id FROM fanline.event_log
    WHERE (published_at, id) <= (%(at)s, %(id)s) ORDER BY published_at DESC, id DESC LIMIT 1
    ON CONFLICT (consumer, vip) DO UPDATE SET published_at = excluded.published_at, id = excluded.id
    WHERE (mark.published_at, mark.id) <> (excluded.published_at, excluded.id)
"""
# The clock has gone back, as at a failover, so rows have lately been logged behind the watermark.
SET_BACK_IF_AHEAD = """
    UPDATE fanline.watermarks SET (published_at, id) = (
        SELECT published_at, id FROM fanline.event_log
        WHERE published_at < now() - interval '10 minutes' UNION ALL SELECT '-infinity', 0
        ORDER BY 1 DESC, 2 DESC LIMIT 1)
    WHERE consumer = %(name)s AND vip = %(vip)s AND published_at > clock_timestamp()
"""
SET_PASSED = """
    INSERT INTO fanline.watermarks (consumer, vip, passed_at) VALUES (%(name)s, %(vip)s, %(at)s)
    ON CONFLICT (consumer, vip) DO UPDATE SET passed_at = excluded.passed_at
"""
DROP_CONSUMER = "DELETE FROM fanline.watermarks WHERE consumer = %(name)s"
