INSERT INTO kinds VALUES (
    1, true, -128, 255, -32768, 65535, -8388608, 16777215, -2147483648, 4294967295, 7,
    -9223372036854775808, 9223372036854775807, 1.1, 3.141592653589793,
    12345.67, -99999999999999999999999999999999999.999999999999999999999999999999, 999999999999999999,
    1, b'1000000011', 18446744073709551615,
    'ab  ', 'héllo 世界 😀', 'café €', 'テスト', 'Aa', 'tiny', 'line\nnext "q" \\', REPEAT('é', 3000),
    x'0100', x'00ff00', x'deadbeef', x'5c27220d0a',
    '2024-02-29', '838:59:59', '13:14:15.123', '13:14:15.123456',
    '2024-02-29 13:14:15', '2024-02-29 13:14:15.123', '2024-02-29 13:14:15.1234', '2024-02-29 13:14:15.123456',
    '2024-02-29 13:14:15', '2024-02-29 13:14:15.120', '2024-02-29 13:14:15.123456', 2024,
    'so, so', 'a,i', '{"b": 1, "a": [null, 2.5, "x, y: \\"z\\"", true, {"é": -70000}]}',
    ST_GeomFromText('POINT(1.5 -2)'), ST_GeomFromText('LINESTRING(0 0, 1 1)', 4326),
    ST_GeomFromText('LINESTRING(0 0, 1 2)'), ST_GeomFromText('POLYGON((0 0, 0 1, 1 1, 0 0))'),
    ST_GeomFromText('MULTIPOINT(0 0, 1 1)'), ST_GeomFromText('MULTILINESTRING((0 0, 1 1))'),
    ST_GeomFromText('MULTIPOLYGON(((0 0, 0 1, 1 1, 0 0)))'), ST_GeomFromText('GEOMETRYCOLLECTION(POINT(1 1))'),
    DEFAULT, DEFAULT
), (
    2, false, 127, 0, 32767, 0, 8388607, 0, 2147483647, 0, 0,
    9223372036854775807, 0, -3.4e38, 5e-324,
    -0.01, 0, -128,
    0, 1, 256,
    '', '', '', '', '', '', '', '',
    x'', x'', x'', x'',
    '1000-01-01', '00:00:00', '00:00:00.001', '23:59:59.999999',
    '9999-12-31 23:59:59', '1969-12-31 23:59:59.999', '1000-01-01 00:00:00.0001', '1969-12-31 23:59:59.999999',
    '2038-01-19 03:14:07', '1970-01-01 00:00:01', '1970-01-01 00:00:01.1', 1901,
    'é', '', '"a: b"',
    ST_GeomFromText('POINT(10 20)', 4326), ST_GeomFromText('POINT(0 0)'), NULL, NULL, NULL, NULL, NULL, NULL,
    DEFAULT, DEFAULT
)

INSERT INTO kinds (id, hidden) VALUES (3, 9);
INSERT INTO kinds (id, document) VALUES (4, 'null'), (5, '[]'), (6, '[1.0, 18446744073709551615, 0.1, -1234567.891]'), (7, '{"": {}}')

UPDATE kinds SET whole = 1, document = JSON_SET(document, '$.b', 2) WHERE id = 1;
UPDATE kinds SET id = 20 WHERE id = 2;
DELETE FROM kinds WHERE id IN (1, 3)

BEGIN;
INSERT INTO orders (note) VALUES ('one'), ('two'), (NULL);
INSERT INTO pairs VALUES ('a', 1, 1), ('é😀', 2, 2), ('"\\', -3, 3);
SAVEPOINT undone;
DELETE FROM orders;
ROLLBACK TO undone;
UPDATE pairs SET v = v + 1;
UPDATE pairs SET a = 'b' WHERE b = 1;
REPLACE INTO orders VALUES (1, 'again');
COMMIT

INSERT INTO typed_keys VALUES
    (1.5, '2024-02-29', '2024-02-29 01:02:03.000004', '2024-02-29 01:02:03.5', '01:02:03', x'01', 5, 'ok', 2001, 1e10, 1),
    (-20, '1969-12-31', '1969-12-31 00:00:00', '2001-01-01 00:00:00', '100:00:00', x'ffffff', 4095, 'sad', 1999, 0.5, 2);
UPDATE typed_keys SET v = 3 WHERE v = 1;
DELETE FROM typed_keys WHERE v = 2

INSERT INTO keyless VALUES (1, 'a'), (2, NULL);
UPDATE keyless SET b = 'b' WHERE a = 2;
DELETE FROM keyless WHERE a = 1

ALTER TABLE orders ADD extra smallint;
INSERT INTO orders (note, extra) VALUES ('wider', 1)

INSERT INTO odd VALUES
    (-1, '-838:59:59', '-00:00:01.5', '-00:00:00.000001', 1, 3), (2, '-01:02:03', '-00:00:00.1', '-100:00:00.5', 2, 1),
    (3, NULL, NULL, NULL, 3, 2);
INSERT INTO unique_keys VALUES (1, 1), (2, 2);
INSERT INTO defaulted_keys VALUES (1)

TRUNCATE pairs

SET sql_mode = '';
INSERT INTO losses VALUES
    (1, NULL, 18446744073709551615, '0001-01-01', 0, '0000-00-00', '0000-00-00', '0000-00-00', 12.3, '[1e22, 1e7]', 1);
DELETE FROM losses
