CREATE TABLE kinds (
    id int PRIMARY KEY,
    flag boolean, tiny tinyint, tiny_u tinyint unsigned, small smallint, small_u smallint unsigned,
    medium mediumint, medium_u mediumint unsigned, whole int, whole_u int unsigned, filled int(5) zerofill,
    big bigint, big_u bigint unsigned, single float, twice double,
    price decimal(12, 2), wide decimal(65, 30), count decimal(18, 0),
    bit1 bit(1), bit10 bit(10), bit64 bit(64),
    fixed char(5), flexible varchar(300), latin varchar(10) CHARACTER SET latin1, sjis varchar(10) CHARACTER SET sjis,
    cased varchar(10) COLLATE utf8mb4_bin, tiny_text tinytext, plain_text text, long_text longtext,
    padded binary(4), bytes varbinary(300), tiny_blob tinyblob, medium_blob mediumblob,
    day date, time0 time, time3 time(3), time6 time(6), at0 datetime, at3 datetime(3), at4 datetime(4), at6 datetime(6),
    stamp0 timestamp NULL, stamp3 timestamp(3) NULL, stamp6 timestamp(6) NULL, year year,
    mood enum('sad', 'so, so', 'é'), tags set('a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i'), document json,
    spot point, shape geometry, line linestring, area polygon, spots multipoint, `lines` multilinestring,
    areas multipolygon, shapes geometrycollection,
    kept int AS (small + 1) STORED, computed int AS (small - 1) VIRTUAL, hidden int INVISIBLE
);

CREATE TABLE orders (id bigint unsigned AUTO_INCREMENT PRIMARY KEY, note varchar(20));

CREATE TABLE pairs (a varchar(20), b int, v int, PRIMARY KEY (b, a));

CREATE TABLE typed_keys (
    price decimal(8, 3), day date, at datetime(6), stamp timestamp(2), span time, bytes binary(3), bits bit(12),
    mood enum('sad', 'ok'), year year, twice double, v int,
    PRIMARY KEY (price, day, at, stamp, span, bytes, bits, mood, year, twice)
);

CREATE TABLE keyless (a int, b text);

CREATE TABLE odd (
    id tinyint PRIMARY KEY, time0 time, time1 time(1), time6 time(6), label enum('it''s', 'b', '"q"'),
    labels set('it''s', 'b')
);

CREATE TABLE unique_keys (a int NOT NULL UNIQUE, v int);

CREATE TABLE defaulted_keys (id int DEFAULT 7 PRIMARY KEY);

CREATE TABLE losses (
    id int PRIMARY KEY, defaulted int DEFAULT 42, huge bigint unsigned, ancient datetime, no_year year, no_day date,
    no_moment datetime, no_stamp timestamp NULL, rounded float(7, 2), document json, label enum('a\\b')
);
