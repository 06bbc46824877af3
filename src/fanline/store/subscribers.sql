CREATE OR REPLACE FUNCTION fanline.note_parcel(parcel fanline.parcels) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE fanline.subscribers
    SET last_parcel = parcel.id, last_cut_at = parcel.cut_at, bytes_out = bytes_out + parcel.bytes,
        events_out = events_out + cardinality(parcel.ids)
    WHERE name = parcel.subscriber;
END
$$;
