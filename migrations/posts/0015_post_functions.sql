-- No table changes. The current functions, in `producers` and `consumers`, follow this file.
DROP FUNCTION IF EXISTS fanline.checked_pairs(bigint[], bigint[], bigint[], text);
