// Up to ROWS queries of one text. The first entry of a list has only the number of the others, in `start`.
//
// A text whose first `shared` tokens lie in another text's rows is described as if it had them too.
// They are then found `jump` rows from where they would be.
struct __align__(16) Tile {
    int start, length, first_query, keys;
    int shared, jump;
};
