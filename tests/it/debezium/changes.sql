-- A blank line ends a transaction.
INSERT INTO kinds VALUES (
    1, true, -32768, 2147483647, -9223372036854775808, 4294967295, 0.1, 2.718281828459045,
    -1234567890.12, 1234567890123456789012345678901234567890, 0.0000000000000000000123, 1234.56, 1.5,
    'a', 'naïve 東京 🌊', E'tab\t"quote" \\ \x01\x7f\n', 'MiXed', 'a.b.c',
    (SELECT decode(string_agg(lpad(to_hex(n), 2, '0'), ''), 'hex') FROM generate_series(0, 255) n),
    '1', '100000000101', '10110', '1100000000',
    '2031-07-09', '23:59:59', '01:02:03.04', '01:02:03.000456', '01:02:03.5+05:30', '01:02:03-01',
    '2031-07-09 01:02:03', '1969-12-31 23:59:59.999', '1901-01-01 00:00:00.000001',
    '2031-07-09 01:02:03+02', '2031-07-09 01:02:03.5+02', '2031-07-09 01:02:03.12-11',
    '2 years 3 mons -4 days 05:06:07.000008', 'f81d4fae-7dec-11d0-a765-00a0c91e6bf6', '{"z":  1.50, "a": []}',
    '{"z":  1.50, "a": []}', '<p>x</p>', 'one=>"1 \" 2"', 'x,l', '(-1.25,1e20)', 'tide mill',
    '2001:db8::1', '198.51.100.0/24', '02:00:5e:10:00:01', '02:00:5e:10:00:00:00:01',
    '[1,5]', '(,9)', '[1.5,2.5)', '[2031-01-01,2031-02-01)', '[2031-01-01,)', 'empty',
    '{t,NULL}', '{1,-2}', '{1,NULL}', '{9223372036854775807}', '{0.5}', '{1e-7}', '{1.1,NULL}', '{1.5}',
    '{"a,b","",NULL}', '{x}', '{"\\x00ff"}', '{2031-07-09}', '{01:02:03.5}', '{"2031-07-09 01:02:03.5"}',
    '{"2031-07-09 01:02:03.5"}', '{"2031-07-09 01:02:03.5+02"}', '{f81d4fae-7dec-11d0-a765-00a0c91e6bf6}',
    '{"{\"a\": 1}"}', '{small,large}', '{192.0.2.1}', '{01:00+02}', '{a=>b}',
    'c', '1', '<(1,2),3>', '{1,-2,3}', '[(1,2),(3,4)]', '(3,4),(1,2)', '[(1,2),(3,4),(5,0)]', '((1,2),(3,4),(5,0))',
    '((1,2),(3,4),(5,0))'
);
INSERT INTO kinds (id) VALUES (2);
INSERT INTO kinds (id, fixed, free, cash, long, raw, bit1, bit12, bits, any_bits, day, t6, tz, ts6, at0, at6, span, pairs, i4s)
VALUES (3, 0, 100, -0.01, '', '', '0', '000000000001', '0', '', '0001-01-01', '24:00', '00:00:00+00', 'infinity',
        '-infinity', '2031-07-09 00:00:00+00', '0', '', '{}');
INSERT INTO kinds (id, bit12, bits, any_bits, day, ts3, ts6, at6, tz)
VALUES (4, '000000000000', '1', '0000000000000001', '0044-03-15 BC', '-infinity', '0044-03-15 12:00 BC',
        '0044-03-15 12:00+00 BC', '24:00+00');
INSERT INTO kinds (id, day, ts6, at6) VALUES (5, '12345-01-01', '12345-01-01', '12345-01-01 00:00+00');
INSERT INTO kinds (id, ts3, ts6) VALUES (6, 'infinity', '-infinity');

UPDATE kinds SET i4 = 0 WHERE id = 3;
DELETE FROM kinds WHERE id = 2;

INSERT INTO lines SELECT 'new', n, E'é🌊\x1f"/' || n % 4 FROM generate_series(1, 24) n;

UPDATE lines SET note = 'changed' WHERE line <= 6;
UPDATE lines SET line = line + 100 WHERE line BETWEEN 5 AND 10;
DELETE FROM lines WHERE line BETWEEN 11 AND 16;

TRUNCATE lines;

INSERT INTO lines VALUES ('after the truncate', 1, 'a');

INSERT INTO generated_keys DEFAULT VALUES;
INSERT INTO constant_keys DEFAULT VALUES;
INSERT INTO floats
SELECT n, n FROM unnest('{0,1,-1.5,0.001,0.00099,9999999,1e7,-1.5e8,1.5e-20}'::float8[]) n;
INSERT INTO "9-odd.Name" VALUES ('k');
INSERT INTO priced VALUES (-0.5, '2031-07-09 01:02:03+02');

INSERT INTO whole VALUES (1, 2, 'a');
UPDATE whole SET note = 'b';
UPDATE whole SET a = 3;
DELETE FROM whole;
INSERT INTO keyless VALUES (1, 'a');
UPDATE keyless SET n = 2;
DELETE FROM keyless;
INSERT INTO indexed VALUES (1, 2, 'a');
UPDATE indexed SET a = 3;
DELETE FROM indexed;

INSERT INTO toasted
SELECT 1, 0, long, long::bytea, to_jsonb(long), hstore('k', long), ARRAY[long], array_fill(1, '{999}'),
       array_fill(1::int8, '{999}'), array_fill(md5('')::uuid, '{300}'), ARRAY[to_jsonb(long)]
FROM repeat('x', 3000) long;

UPDATE toasted SET n = 1;
UPDATE toasted SET id = 2;

INSERT INTO losses
VALUES (1, NULL, 'here', 'NaN', 'Infinity', 1.10, 'infinity', '1000000 years', '{{1,2},{3,4}}', '[0:1]={5,6}',
        (7, 1.1, '1970-01-03'), '{1 day}', '0/1', 'me', '{101}', '-Infinity', '((0,0),(0,0))');
DELETE FROM losses;
