//! Random schema changes for the workload, with writes to what they have made. None of its statements fails.

use fastrand::Rng;

struct Table {
    name: String,
    /// Those that it has been given here.
    columns: Vec<String>,
}

pub struct Designer {
    random: Rng,
    is_postgres: bool,
    /// The workload's own come first. They keep their names.
    tables: Vec<Table>,
    fixed: usize,
    names: u32,
    pub changes: u32,
}

impl Designer {
    pub fn new(tables: &[&str], is_postgres: bool, seed: u64) -> Self {
        let tables = Vec::from_iter(tables.iter().map(|name| Table { name: name.to_string(), columns: Vec::new() }));
        Self { random: Rng::with_seed(seed), is_postgres, fixed: tables.len(), tables, names: 0, changes: 0 }
    }

    fn name(&mut self) -> String {
        self.names += 1;
        format!("x{}", self.names)
    }

    pub fn write(&mut self, fresh: u32) -> String {
        let (index, rest) = (self.random.usize(..self.tables.len()), self.random.u32(..9));
        let Table { name, columns } = &self.tables[index];
        let key = if ["pairs", "bag"].contains(&&**name) { "a" } else { "id" };
        match self.random.choice(columns) {
            Some(column) if rest % 2 == 0 => format!("UPDATE {name} SET {column} = {fresh} WHERE {key} % 9 = {rest}"),
            _ if index >= self.fixed => format!("INSERT INTO {name} (id) VALUES ({fresh})"),
            _ => "SELECT 1".to_owned(),
        }
    }

    pub fn change(&mut self) -> String {
        let (index, new, number) = (self.random.usize(..self.tables.len()), self.name(), self.names);
        let (is_free, count, name) = (index >= self.fixed, self.tables.len(), self.tables[index].name.clone());
        let columns = &mut self.tables[index].columns;
        let place = (!columns.is_empty()).then(|| self.random.usize(..columns.len()));
        self.changes += 1;
        let clause = match (self.random.u8(..12), place) {
            (0 | 1, _) if count < self.fixed + 4 => {
                self.tables.push(Table { name: new.clone(), columns: Vec::new() });
                return format!("CREATE TABLE {new} (id int PRIMARY KEY); INSERT INTO {new} VALUES (0)");
            }
            (0, _) if is_free => return format!("DROP TABLE {}", self.tables.remove(index).name),
            (1, _) if is_free => return format!("TRUNCATE {name}"),
            (2 | 3, _) if is_free && index + 1 < count => {
                let other = std::mem::replace(&mut self.tables[count - 1].name, name.clone());
                self.tables[index].name.clone_from(&other);
                let steps = [(&name, &new), (&other, &name), (&new, &other)];
                return match self.is_postgres {
                    true => steps.map(|(old, new)| format!("ALTER TABLE {old} RENAME TO {new}")).join(";"),
                    false => format!("RENAME TABLE {}", steps.map(|(old, new)| format!("{old} TO {new}")).join(",")),
                };
            }
            (2..=4, _) if is_free => {
                self.tables[index].name.clone_from(&new);
                format!("RENAME TO {new}")
            }
            (4 | 5, Some(place)) => format!("DROP COLUMN {}", columns.remove(place)),
            (6 | 7, Some(place)) => {
                format!("RENAME COLUMN {} TO {new}", std::mem::replace(&mut columns[place], new.clone()))
            }
            (8, Some(place)) if self.is_postgres => format!("ALTER {0} TYPE bigint USING {0} + 1", columns[place]),
            (8, Some(place)) => format!("MODIFY {} bigint", columns[place]),
            (choice, _) => {
                columns.push(new.clone());
                format!(
                    "ADD COLUMN {new} int {}",
                    if choice % 2 == 0 { String::new() } else { format!("DEFAULT {number}") }
                )
            }
        };
        format!("ALTER TABLE {name} {clause}")
    }
}
