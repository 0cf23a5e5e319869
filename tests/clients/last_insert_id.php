<?php
// One request, which inserts rows through PDO in autocommit. Prints what lastInsertId() gave for each row's label.
// It starts once its input ends, so that several can start together.
[, $dsn, $name, $rows, $call] = $argv;

$pdo = new PDO($dsn, options: [PDO::ATTR_ERRMODE => PDO::ERRMODE_EXCEPTION]);
echo "connected\n";
stream_get_contents(STDIN);

$ids = [];
for ($row = 0; $row < $rows; $row++) {
    $label = "$name/$row";
    $pdo->prepare("INSERT INTO item (label) VALUES (?)")->execute([$label]);
    $ids[$label] = match ($call) {
        "unnamed" => $pdo->lastInsertId(),
        "named" => $pdo->lastInsertId("item_id_seq"),
        "never" => null,
    };
}
echo json_encode($ids), "\n";
